"""What becomes of a message whose attempt failed, and what is written down about it."""

import logging
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sqlalchemy.exc import DBAPIError

from sa_outbox.errors import OutboxError
from sa_outbox.message import Message
from sa_outbox.options import Duration, micros, seconds
from sa_outbox.relay.consumer import Consumer, name_of
from sa_outbox.signals import Reject, RetryAfter
from sa_outbox.store.settlement import Outcome
from sa_outbox.store.tables import DEAD, DELAYED

log = logging.getLogger("sa_outbox")

FailureHook: TypeAlias = Callable[[Message, BaseException], Duration | Reject | RetryAfter | None]

_ERROR_BYTES = 1000


def describe(error: BaseException) -> str:
    """A short text that any database can store."""
    try:
        text = str(error)[:_ERROR_BYTES]
    except Exception:
        text = ""
    full = f"{type(error).__name__}: {text}" if text else type(error).__name__
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in full)
    return printable.encode()[:_ERROR_BYTES].decode(errors="ignore")


def for_log(error: BaseException) -> str:
    """The type and the place of an error. Its text may quote a payload, so it is left out."""
    frames = list(traceback.walk_tb(error.__traceback__))[-8:]
    places = (f"  {f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames)
    return "\n".join((type(error).__name__, *places))


def own_error(error: BaseException) -> str:
    """For an error of the relay's own work: the driver's first line, which quotes no row."""
    if isinstance(error, DBAPIError) and error.orig is not None:
        return describe(error.orig).partition("\n")[0]
    return describe(error) if isinstance(error, OSError | OutboxError) else for_log(error)


def dead(consumer: Consumer, reason: str | None, *, charged: bool) -> Outcome:
    return Outcome(DEAD, 0, reason, charged, holds_key=not consumer.skip_dead)


def judge(
    consumer: Consumer, hooks: Sequence[FailureHook], message: Message, error: BaseException
) -> Outcome:
    """Spend an attempt. If any is left, the first hook with an answer decides, else the policy."""
    for hook in hooks:
        try:
            answer = hook(message, error)
            if answer is not None:
                delay = _delay_of(answer)
                break
        except (Reject, RetryAfter) as raised:
            delay = _delay_of(raised)
            break
        except BaseException as broken:
            log.error("on_failure hook %s raised %s", name_of(hook), for_log(broken))
    else:
        if isinstance(error, Reject | RetryAfter):
            delay = _delay_of(error)
        else:
            delay = consumer.retry.delay(message.attempt)
    if delay is None or message.attempt >= consumer.retry.max_attempts:
        log.error("%r is dead after %s", message, for_log(error))
        return dead(consumer, describe(error), charged=True)
    level = logging.DEBUG if isinstance(error, RetryAfter) else logging.WARNING
    if log.isEnabledFor(level):
        log.log(level, "%r is due again in %.3g s after %s", message, delay, for_log(error))
    return Outcome(DELAYED, micros(delay), describe(error), charged=True)


def _delay_of(answer: Any) -> float | None:
    if isinstance(answer, Reject) or answer is Reject:
        return None
    if isinstance(answer, RetryAfter):
        return answer.delay
    return seconds(answer, "what on_failure returns", zero=True)
