"""From a Graph to a Program: fuse, choose tiles, place in one arena, compile. Nothing here imports torch."""
