"""The ledger, holds and the audit."""
