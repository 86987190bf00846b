# MTD_TF_EXPORT=$PWD/saved_models/digits/serving docker compose -f deploy/compose.yaml up
services:
  pool:
    image: tensorflow/serving:${TF_SERVING_TAG:-latest}
    restart: unless-stopped
    environment:
      MODEL_NAME: pool
    # Request batching stays off: with it, one refused row would fail other callers' requests.
    command: ["--monitoring_config_file=/etc/serving/monitoring.config"]
    ports:
      # REST only. The gRPC port, 8500, has no authentication and accepts config reloads.
      - "127.0.0.1:8501:8501"
    volumes:
      - "${MTD_TF_EXPORT:?set it to the folder that holds the numbered versions}:/models/pool:ro"
      - "./monitoring.config:/etc/serving/monitoring.config:ro"
