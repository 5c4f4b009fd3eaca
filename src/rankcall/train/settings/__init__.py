"""The plugins, handlers and enumerations with which a script configures an `Accelerator`."""
