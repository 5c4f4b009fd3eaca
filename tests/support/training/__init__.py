"""Jobs that train rightly and wrongly, and the rig that runs them."""
