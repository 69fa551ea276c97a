"""A round of local steps, written once. A mesh and a site both drive these functions.

`equations` has the method, `timing` says when each part of it happens, and `codec` runs an exchange
for it. `courier` moves the payloads on a mesh, as a store does for sites.
"""
