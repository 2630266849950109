"""File access that is safe against concurrent writers."""
