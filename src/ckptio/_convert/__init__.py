"""Plans, shard writing, receipts, recipes and bulk runs."""
