"""What puts, gets and checkpoints all need to know about the values of users."""
