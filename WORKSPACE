workspace(name = "fusecomm")

load("//third_party:repositories.bzl", "fusecomm_repositories")

fusecomm_repositories()
