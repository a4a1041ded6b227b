"""The search behind `plan_placement`, on whole numbers."""
