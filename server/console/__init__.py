"""The web console and its JSON API. A page and its route in the API call one function."""
