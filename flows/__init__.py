"""The command line, and the Prefect flow that decides which stages run."""
