"""The processes of a job: joining, messages between hosts, the watchdog and the local launcher."""
