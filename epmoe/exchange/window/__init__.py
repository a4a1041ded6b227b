"""The memory that ranks share: its layout, and one provider for each transport."""
