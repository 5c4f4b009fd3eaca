"""`rankcall attach` on one host: finds a job that was started without rankcall, and samples it. It only reads."""
