"""What ckptio stores: plans, claims, receipts, outcomes and reports."""
