"""The Import page: `uploads` asks with `fields` for what files leave open, and `stored` changes the store."""
