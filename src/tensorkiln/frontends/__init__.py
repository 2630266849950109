"""The only places that turn other libraries' graphs into ours."""
