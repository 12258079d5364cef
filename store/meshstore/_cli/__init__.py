"""The `meshstore` command. Commands that need no tensors import no torch."""
