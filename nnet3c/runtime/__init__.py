"""The back ends that execute a Program, and the streams and batches that supply its inputs."""
