"""Where workers run. Starts and ends them, and carries packets; knows nothing of commands."""
