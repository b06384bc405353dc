"""The web console and its JSON API, both derived from the operations in `server/api`.

Start in `app.py`. `actions.py` makes each operation's route and form, and `routing.py` guards
them. The other modules are pages, which call operations and fill in `templates/`.
"""
