"""Running a smolagents agent on one of our executors."""
