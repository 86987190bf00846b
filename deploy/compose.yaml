# MTD_TF_EXPORT=$PWD/saved_models/digits/serving docker compose -f deploy/compose.yaml up
# To watch its callers, send them to this server in place of port 8501:
# mtd-tf serve saved_models/digits --port 8502 --upstream http://127.0.0.1:8501
services:
  pool:
    image: tensorflow/serving:${TF_SERVING_TAG:-2.20.0}
    restart: unless-stopped
    environment:
      MODEL_NAME: pool
    # Request batching stays off: with it, one refused row would fail other callers' requests.
    command:
      - "--monitoring_config_file=/etc/serving/monitoring.config"
      # gRPC has no authentication and accepts config reloads, so it gets no port, even on the Compose network.
      - "--port=0"
      - "--grpc_socket_path=/tmp/grpc.sock"
    ports:
      - "127.0.0.1:8501:8501"
    volumes:
      - "${MTD_TF_EXPORT:?set it to the folder that holds the numbered versions}:/models/pool:ro"
      - "./monitoring.config:/etc/serving/monitoring.config:ro"
