"""Loading object code into this process."""
