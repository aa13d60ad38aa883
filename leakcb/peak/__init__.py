"""What fills the memory at the peak of one call."""
