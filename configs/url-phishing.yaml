# A detector of phishing URLs, from a table of their features.
# TabularBench's threat: a phishing row moves by an L2 length of 0.5, within the relations.
data:
  source: url-phishing
threat:
  norm: l2
  epsilon: 0.5
  # Those of Simonetto et al., less two that real rows break.
  relations:
    - length_hostname <= length_url
    - nb_external_redirection <= nb_redirection
    - nb_dots + nb_hyphens + nb_at + nb_qm + nb_and + nb_or + nb_eq + nb_underscore + nb_tilde + nb_percent
      + nb_slash + nb_star + nb_colon + nb_comma + nb_semicolumn + 3 * nb_space <= length_url
    - 3 * nb_www + 4 * nb_com + 2 * http_in_path <= length_url
    - nb_com > 0 implies nb_dots > 0
    - http_in_path > 0 implies nb_slash > 0
    - nb_space > 0 implies ratio_digits_url > 0
    - port > 0 implies ratio_digits_url > 0
training:
  epochs: 30
  batch_size: 256
  learning_rate: 0.01
  # The hardened part of an `anchored` member is linear in all that this budget can move, so one step is enough.
  attack_steps: 1
  clean_weight: 0.3
decision:
  false_alarms: 0.185
audit:
  benign: legitimate
