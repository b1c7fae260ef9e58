"""Tables and their columns as model inputs."""
