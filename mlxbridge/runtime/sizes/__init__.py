"""Functions whose sizes vary: which sizes there are (`span`), and their graphs at many of them (`survey`)."""
