from shampoo_ref.backend.contract import Backend

__all__ = ["Backend"]
