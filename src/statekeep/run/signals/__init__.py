"""Turn a stop signal into a save, and keep it from killing the job's child processes before that."""
