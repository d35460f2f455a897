"""What the program's threads do: record each call, and digest what it sends and receives."""
