"""What every page is made of: link state, forms, the report, and the charts' common parts."""
