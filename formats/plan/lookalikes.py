from planfeed.formats.plan.key_collisions import KeyCollisionGuard as Lookalikes  # noqa: F401
