"""Pure geometry: which holder's elements go where in a destination. No I/O and no torch."""
