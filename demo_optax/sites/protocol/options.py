"""The arguments of `join` that are each site's own."""

import dataclasses

from demo_optax.sites.store.keys import Name


@dataclasses.dataclass(frozen=True)
class SiteOptions:
    """How one site takes part in rounds.

    Attributes:
        name: Its own.
        quorum: The fewest sites with which it will seal a round.
        grace: The seconds that it waits for a site which has been on time lately.
        keep_pace: Whether it takes fewer steps in a round if it is slower than the leaders.
        donate: Whether `sync` may use up its arguments.
        create: Whether it may found the run.
        catch_sigterm: Whether SIGTERM ends its loop.
        own_data: Whether it trains on data that the others lack.
    """

    name: Name
    quorum: int
    grace: float
    keep_pace: bool = True
    donate: bool = False
    create: bool = True
    catch_sigterm: bool = False
    own_data: bool = False
