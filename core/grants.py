"""What robot and server tell each other about consent, beyond its purposes."""

from covey.core.consent import Grant, Withdrawal

__all__ = "Grant", "Withdrawal"
