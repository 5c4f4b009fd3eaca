"""The zygote imports it."""
