"""Image files and folders as model inputs."""
