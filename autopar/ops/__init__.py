"""Operations that come with their own sharding rule."""
