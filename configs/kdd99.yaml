# A detector of network intrusions, from a table of connections.
# Five categories, trained without duplicates, tested on `corrected`.
data:
  source: kdd99
threat:
  # Each number below may pass over this share of its column's training values.
  # Ties are free, so a column that is nearly always 0, such as `hot`, is held only by its `max`.
  epsilon: 0.1
  # Normal connections are attacked too, so that the figure also covers forced false alarms.
  benign_attacks: true
  # An intruder can add to a connection and spread connections out, but cannot take away what the attack
  # needs. So the protocol, service, flag, error rates, and the victim's records of logins and root access
  # are not listed, and stay fixed.
  columns:
    # Holding a connection open, for up to an hour.
    duration: {direction: up, max: 3600}
    # Padding what is sent, and asking for more in return, up to a megabyte.
    src_bytes: {direction: up, max: 1000000}
    dst_bytes: {direction: up, max: 1000000}
    # Harmless extra commands in a session.
    hot: {direction: up, max: 30}
    num_file_creations: {direction: up, max: 10}
    num_access_files: {direction: up, max: 5}
    # Connections in the last two seconds: fewer by slowing down, more by adding decoys.
    # A connection counts itself, and the counters stop at 511.
    count: {min: 1, max: 511}
    srv_count: {min: 1, max: 511}
    # The same over the longer window, whose counters stop at 255.
    dst_host_count: {min: 1, max: 255}
    dst_host_srv_count: {min: 1, max: 255}
    # Decoys to other services and hosts, and the choice of source port, set these shares.
    same_srv_rate: {min: 0, max: 1}
    diff_srv_rate: {min: 0, max: 1}
    srv_diff_host_rate: {min: 0, max: 1}
    dst_host_same_srv_rate: {min: 0, max: 1}
    dst_host_diff_srv_rate: {min: 0, max: 1}
    dst_host_same_src_port_rate: {min: 0, max: 1}
    dst_host_srv_diff_host_rate: {min: 0, max: 1}
pool:
  n: 5
  k: 3
  # Networks, because hardened trees held far less when 17 columns move at once.
  architectures: [piecewise, mlp]
training:
  # Chosen with eight kinds of attack held out of training: strong decay and balance caught more of those.
  epochs: 1
  weight_decay: 1.0
  batch_size: 256
  learning_rate: 0.01
  attack_steps: 2
  # u2r has 52 rows among 145,586.
  balance: 0.9
  clean_weight: 0.3
audit:
  benign: normal
  balanced: true
