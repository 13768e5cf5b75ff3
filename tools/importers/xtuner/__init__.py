"""XTuner's preset packs and order, as a plan. Start with plan.py."""
