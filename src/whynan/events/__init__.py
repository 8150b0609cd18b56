"""The one view of training: the only code that hooks backward, optimizers, scalers, loaders and modules.

Whoever wants to see these subclasses `listener.Listener`, and passes it to `subscriptions.subscribed`.
"""
