"""The requests that clients, volumes and the controller send, and their replies."""
