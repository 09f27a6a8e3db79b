"""`python -m bytegate`."""

from bytegate.cli import main

raise SystemExit(main())
