"""The CrossGuard pack: `pulumi preview --policy-pack infra/policy`."""
