"""How a call reads and writes cells: all its writes or none, whatever other threads do."""
