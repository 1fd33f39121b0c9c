//! The arguments of `ctl accounts`.

use clap::{Args, Subcommand, ValueEnum};
use llmgw_config::settings;
use llmgw_tenancy::Path;

#[derive(Subcommand)]
pub(crate) enum AccountCommand {
    /// Create an account that needs no approval, and print its password once
    Create(PlaceArgs),
    /// List accounts
    List,
    /// Approve an account that has signed up, by default into the team that it asked for
    Approve(PlaceArgs),
    /// Change an account's role or team. Changing the team revokes its keys
    Set(PlaceArgs),
    /// Suspend an account: end its sessions and disable its keys
    Suspend { email: String },
    /// Undo a suspension
    Reinstate { email: String },
    /// End an account's sessions, and print a new password once
    ResetPassword { email: String },
    /// Link an account to a person at the OpenID provider. The account's password stops working
    Link {
        email: String,
        /// The person's OpenID subject, which the console shows them when they sign in
        #[arg(long)]
        subject: String,
    },
    /// Delete an account, and revoke its keys. Its usage is kept
    Delete { email: String },
}

#[derive(Args)]
pub(crate) struct PlaceArgs {
    pub(crate) email: String,
    /// The account's team. Only an operator or a viewer may have no team
    #[arg(long, value_name = "ORG/TEAM")]
    pub(crate) team: Option<Path>,
    /// The account's role. A new account is a member by default
    #[arg(long, value_enum)]
    pub(crate) role: Option<Role>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Role {
    Member,
    TeamAdmin,
    /// Sees everything that an operator sees, but cannot change it
    Viewer,
    Operator,
}

impl From<Role> for settings::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Member => Self::Member,
            Role::TeamAdmin => Self::TeamAdmin,
            Role::Viewer => Self::Viewer,
            Role::Operator => Self::Operator,
        }
    }
}
