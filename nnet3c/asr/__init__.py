"""Speech recognition: `Recognizer`, its streams and its results."""
