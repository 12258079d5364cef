"""What the client and the service both use. Nothing here imports torch or Monarch."""
