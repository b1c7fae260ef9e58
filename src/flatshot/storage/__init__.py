"""What is kept on disk, and how earlier formats of it are read."""
