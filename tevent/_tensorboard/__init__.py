"""Writes a stored run as TensorBoard's event files. Importing this loads no TensorBoard."""

from tevent._tensorboard.follower import Follower
from tevent._tensorboard.settings import destination, sagemaker_arguments

__all__ = ["Follower", "destination", "sagemaker_arguments"]
