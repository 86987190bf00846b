"""What every layer uses: errors, settings, files, progress and raw inputs."""
