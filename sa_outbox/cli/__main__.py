"""`python -m sa_outbox.cli`, for where the script is not on the path."""

from sa_outbox.cli import main

if __name__ == "__main__":
    main()
