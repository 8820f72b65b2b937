"""`/docs` and the OpenAPI description that it is rendered from. The page loads nothing else."""

from plimsoll_router.frontend.api.docs.rendering import description, page

__all__ = ["description", "page"]
