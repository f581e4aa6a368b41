"""What a kernel needs to know about the processor's registers."""

__all__: list[str] = []
